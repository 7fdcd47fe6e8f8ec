"""The command line, the Gradio app and the HTML report."""
