"""What every rule's promise rests on: the certificate, conformal sets, and checks of the rows."""
