"""`gpubus ui`: pages that draw what the API answers. See docs/console.md."""
