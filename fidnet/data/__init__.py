"""Clean scenes, the patches cut from them, and the noise added to those."""
