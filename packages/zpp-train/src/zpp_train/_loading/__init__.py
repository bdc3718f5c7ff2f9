"""Where each tensor's first values come from, and the part of them that a rank keeps."""
