"""Speed, memory and accuracy beside torch and other libraries. Run `make bench`."""
