"""Pod manifests."""
