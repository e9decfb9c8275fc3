"""What a GPU does differently. Only the kernel that a variant belongs to calls it."""
