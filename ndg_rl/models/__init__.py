"""The tokenizer, the LSTM network and its model directory, and pretrained language models."""
