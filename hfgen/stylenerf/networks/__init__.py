"""The generator: radiance fields, volume rendering and upsampling."""
