"""EDM, EDM2, flow matching and TBSM."""
