"""From calibration photos to a profile, and from a profile to an edit."""
