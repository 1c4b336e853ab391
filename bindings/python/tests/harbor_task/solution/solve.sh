#!/bin/bash
tr ' ' '\n' <words.txt | sort | uniq -c | awk '{ print $2, $1 }' >counts.txt
