"""From raw files to NetCDF: images are cut into tiles, whose outputs are blended."""
