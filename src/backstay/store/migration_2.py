"""Format 2 notes which conversations hold each encrypted value, so that pruning can remove it.

Nobody knows who holds the values of format 1. They go to the conversation '', which never ends.
"""

SQL = """
    CREATE TABLE backstay_holders (
        placeholder TEXT NOT NULL,
        conversation TEXT NOT NULL,
        PRIMARY KEY (placeholder, conversation)
    );
    CREATE INDEX backstay_holders_by_conversation ON backstay_holders (conversation);
    INSERT INTO backstay_holders SELECT placeholder, '' FROM backstay_sealed
"""
