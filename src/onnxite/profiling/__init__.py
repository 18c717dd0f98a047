"""Where a run's time goes, how near that is to the machine's peaks, and a page that shows it."""
