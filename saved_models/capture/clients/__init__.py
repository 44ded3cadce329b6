"""What clients send and get: ragged and sparse tensors, records, and requests that hold them."""
