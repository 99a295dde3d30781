"""One module for each kind of kernel that several rules use: it chooses the kernel, and fills in its launch."""
