"""Whether a run fits some hardware, and how long it takes there, found without that hardware or any data."""
