"""Commands that regenerate the long studies and the timings."""
