"""Work on whole files: denoising one, denoising many, and surveying one."""
