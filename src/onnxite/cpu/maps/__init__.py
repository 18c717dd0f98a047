"""The schedules of what is no product: maps, windows, reductions and loops written by hand."""
