"""The flat .bin files of llama2.c and llama2.rs."""
