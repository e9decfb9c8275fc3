"""Moving ranges of slots: slicing, filtering, taking and resizing."""
