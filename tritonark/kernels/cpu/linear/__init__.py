"""W4A16 and W4A8 products, for one matrix or for rows grouped by expert."""
