"""examples/tenants in real processes, under its manifest. Its own tests are beside it."""
