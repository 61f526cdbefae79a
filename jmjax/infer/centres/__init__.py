"""Random effects above the subject: given them, subjects are independent."""
