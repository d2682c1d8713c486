"""The paper's pipeline, for networks that denoise a cube's bands directly."""
