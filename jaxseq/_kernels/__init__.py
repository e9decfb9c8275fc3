"""Arrays and offsets in, arrays out. The portable form of each kernel suits an accelerator."""
