"""Source code as training data: trees and fill-in-the-middle."""
