"""Dark and white references, bad pixels and the camera file."""
