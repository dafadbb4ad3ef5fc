"""What a loader needs to work with torch, Lightning, Fabric and accelerate. No batch passes through here."""
