"""Reading, splitting, augmenting and downloading data."""
