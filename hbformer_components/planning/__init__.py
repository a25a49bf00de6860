"""The dataset fingerprint, and the planner that derives a bundle's settings from it."""
