"""Operations that no instruction does, spelled in ones that vectorize."""
