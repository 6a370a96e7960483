"""Named arrays that hold episodes end to end, in memory or in an `.npz`."""
