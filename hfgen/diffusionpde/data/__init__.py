"""Physical fields: named float channels on a rectangular grid, in physical units."""
