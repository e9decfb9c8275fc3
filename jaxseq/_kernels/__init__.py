"""Arrays and offsets in, arrays out. Each family's folder also holds its variants for devices."""
