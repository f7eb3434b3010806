"""What training minimises. An objective returns sums, which its caller divides once."""
