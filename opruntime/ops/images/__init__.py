"""Decoding and resampling images, and the regions and boxes of detection."""
