"""What a loader reports: stats, the bottleneck, progress bars and traces."""
