"""A local web application in which a reader accepts, corrects or rejects findings."""
