"""Everything that calls TVM's compiler. Services import it only in supervised children."""
