"""Plain `nn.Module`s, their cards and their files."""
