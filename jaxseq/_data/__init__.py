"""Host-side data: lists, batching and other libraries."""
