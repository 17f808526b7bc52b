"""`aioleader resign`: ask the holder to step down, and see who follows."""
