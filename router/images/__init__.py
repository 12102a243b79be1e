"""From the images that clients send to the units and placeholders of a job."""
