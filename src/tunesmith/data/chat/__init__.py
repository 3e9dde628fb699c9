"""Chat templates: choosing, rendering and verifying them."""
