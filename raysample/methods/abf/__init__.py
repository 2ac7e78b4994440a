"""The adaptive biasing force on a grid."""
