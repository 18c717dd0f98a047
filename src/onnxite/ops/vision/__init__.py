"""Operators on feature maps: windows, resampling and detection."""
