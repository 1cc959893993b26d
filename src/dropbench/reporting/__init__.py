"""From results to what people read: answers, the page, the terminal's tables and the files beside them."""
