"""The page that plays a dataset's episodes, and takes decisions about them."""
