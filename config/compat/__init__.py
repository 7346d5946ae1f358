"""Accept the keys of verl, its older releases, its SFT trainers and EasyR1."""
