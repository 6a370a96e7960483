"""What `Processor` needs to stand between a trained model and a live environment."""
