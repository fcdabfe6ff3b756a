"""What is on disk: runs, quantized folders, mixtures and public models, and loading them."""
