# A scaling study that takes minutes on a laptop:
#   allsky sweep tuning/radar_scaling.yaml data.store=radar.zarr
preset: weathergfm-scaling
recipe: weathergfm-radar
run.name: radar-scaling

model: {image_px: 32, patch_px: 4, depth: 2, heads: 2}
optimizer: {rate: 4e-3, base_width: 32, warmup_steps: 10}
train: {batch_size: 16, val_samples: 1280, validate_every: 10000, checkpoint_every: 10000}
objective.saved_prompts: 2

study:
  sizes: [8, 16, 32, 64]
  budgets: [1024, 2048, 4096, 8192, 16384]
  distinct: [1]
  seeds: [0, 1]
  single_tasks: []
  held_out: [{size: 96, budget: 40960}]
