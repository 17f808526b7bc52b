"""Terms: what users get, the state behind it, and the table that begins and ends them."""
